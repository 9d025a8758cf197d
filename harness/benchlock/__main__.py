from benchlock.cli.main import main

main()
