"""Weight formats, a module for each family. docs/adding-a-format.md shows how to write one."""
