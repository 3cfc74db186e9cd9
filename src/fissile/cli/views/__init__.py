"""Plans and results as people read them: text, and the web page."""
