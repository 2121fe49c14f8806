"""An opened input as an immutable dataset: its survey, its sample and its batches."""
