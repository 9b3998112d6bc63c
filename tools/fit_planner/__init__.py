"""Times the planner's candidates in a model's order, and fits its cost models to those times."""
