from hotrow.cli import main

main()
