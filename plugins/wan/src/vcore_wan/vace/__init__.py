"""VACE (arXiv 2503.07598): a control video, a mask and reference pictures."""
