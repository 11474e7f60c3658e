"""`apl report`: an HTML page, PDF figures, and LaTeX and Markdown tables from a folder of results."""
