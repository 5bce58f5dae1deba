"""What each page's snippets take for granted: its name -> (a scratch folder) -> variables, on the default device."""

INPUTS = {}
