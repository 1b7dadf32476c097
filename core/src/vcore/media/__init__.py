"""Images and video files. PyAV is imported only when a video is read or written."""
