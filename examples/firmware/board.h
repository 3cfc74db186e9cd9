/* What a program needs from Arm's MPS2 and MPS3 boards, as QEMU emulates them. */
#ifndef BOARD_H
#define BOARD_H

#include <stdint.h>

/* To the debugger's console. */
void board_print(const char *text);
void board_print_number(uint32_t number);

/* Processor clock ticks since reset. */
uint32_t board_ticks(void);

#endif
