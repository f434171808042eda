from gpuledger.cli.entry import main

main()
