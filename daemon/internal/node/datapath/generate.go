package datapath

//go:generate go tool bpf2go -cc clang-14 -strip llvm-strip-14 -target bpfel -type command -type event -type flow -type query -type result -type binding -type decisions -type addr -type endpoint_flag -type generation -type operation -type outcome -type relation -type sent -type stage -type via bpf ../../../../bpf/latch.c -- -O2 -mcpu=v2 -Wall -Werror -I/usr/include/x86_64-linux-gnu -I/usr/include/aarch64-linux-gnu
