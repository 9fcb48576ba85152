from thyroscope.cli.app import main

main()
