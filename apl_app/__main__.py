from apl_app.cli import app

app(prog_name="apl")
