from fedpriv.cli.app import main

main()
