"""`gradcomp try`: short runs of the user's own script, uncompressed and with each candidate config."""
