from mmserve.cli import main

raise SystemExit(main())
