from synergy_cli.cli.main import main

main()
