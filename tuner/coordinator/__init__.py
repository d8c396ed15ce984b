"""The coordinator decides what runs where, for how long, and which config is to blame for a failure.

`server` owns the sockets and the store. Everything behind it is free of I/O: messages and the time go in, and `effects`
come out. A search waits in `admission`, and then joins the `scheduler`, which gives its work to `workers` through
`compiles` and `devices`. `search` decides what that work is, with the help of `race`, `vote`, `guard_pages` and
`parking`.
"""
