from mmserve.cli.main import main

raise SystemExit(main())
