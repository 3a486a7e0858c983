"""The version of every distribution. Their builds read it from here."""

__version__ = "0.2.0"
