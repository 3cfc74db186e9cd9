"""One file for each kind of kernel. The target imports them all, which registers them."""
