from raypipe.cli.main import main

main()
