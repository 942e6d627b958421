"""Start-up checks: a fast path is used only after it has reproduced the plain one."""
