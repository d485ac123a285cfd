from rollcluster.cli import main

main()
