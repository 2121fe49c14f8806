"""The LightningModule, its DataModule and a Trainer for them: thin shells over core/ and data/."""
