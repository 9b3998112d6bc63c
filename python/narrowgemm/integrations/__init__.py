"""Puts narrowgemm under other programs. Nothing here acts until it is asked to."""
