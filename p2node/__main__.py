from p2node._cli import main

main(prog_name="p2node")
