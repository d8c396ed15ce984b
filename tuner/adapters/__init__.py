"""The adapters for kernel languages other than Triton. Each one needs the extra that has its name.

A language's files share a prefix, and do not form a package. The package's `__init__` would be the public module, such
as `tunepool.adapters.helion`, and would import the language. A worker that needs only one small file, such as
`helion_candidate`, would then spend seconds on that import.
"""
