from sqltree.cli import main

main()
