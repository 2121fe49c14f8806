# A process for each GPU. On a CPU, give trainer.devices.
accelerator: auto
devices: auto
strategy: ddp
