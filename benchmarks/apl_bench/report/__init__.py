"""`apl report`: a page, figures and tables from a folder of results."""
