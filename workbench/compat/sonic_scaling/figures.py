from workbench.studies.sonic_scaling.plots import scaling as scaling
