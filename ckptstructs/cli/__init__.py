"""The `ckptstructs` command."""
