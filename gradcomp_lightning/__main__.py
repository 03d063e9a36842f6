import sys

from gradcomp_lightning.integrations.command import main

sys.exit(main())
