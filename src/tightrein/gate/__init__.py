"""The one gate that every effect passes, and the views of a run that users hold."""
