"""From a glTF file to views, and from views back to textures. It all runs on the CPU, and needs no display."""
