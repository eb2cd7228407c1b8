from trtregions.cli import run

run()
