# That plugin's test runs from test_plugin.py, once the plugin is installed.
collect_ignore = ["model-plugin"]
