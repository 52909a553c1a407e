from i2cdml.cli import main

raise SystemExit(main())
