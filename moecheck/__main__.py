from moecheck.cli import main

main()
