from tilewright.cli import main

raise SystemExit(main())
