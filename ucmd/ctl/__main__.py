from ucmd.ctl.main import main

main()
