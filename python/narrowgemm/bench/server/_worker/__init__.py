"""The benchmark's half inside an engine's process.

The stock engine must not import narrowgemm. So this folder is loaded as a top-level package of
another name, and its modules import only each other, torch and the engine.
"""
