from whitecap.cli import main

main()
