from ucmd.daemon.main import main

main()
