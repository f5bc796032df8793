"""One module for each command, with `HELP`, `add_arguments(parser)` and `run(args)`, which returns the exit code.

Every module here is imported to build the parser, so a library that is optional or slow to load is imported in `run`.
"""
