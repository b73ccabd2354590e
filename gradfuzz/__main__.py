from gradfuzz.cli import main

main()
