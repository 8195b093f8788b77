from cutgen.cli import main

main()
