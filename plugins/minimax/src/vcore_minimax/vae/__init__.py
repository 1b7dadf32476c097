"""The video and audio VAEs."""
