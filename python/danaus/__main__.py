from danaus.cli import main

main()
