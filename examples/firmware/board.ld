/* The Makefile gives FLASH and RAM, the board's addresses. */
ENTRY(on_reset)

SECTIONS {
    .vectors 0 : { KEEP(*(.vectors)) }
    .text FLASH : { *(.text*) *(.rodata*) . = ALIGN(8); data_image = .; }
    .data RAM : AT(data_image) { data_start = .; *(.data*) data_end = .; }
    .bss (NOLOAD) : { *(.bss*) *(COMMON) bss_end = .; }
    .stack (NOLOAD) : ALIGN(8) { . += 32K; stack_top = .; }
    /DISCARD/ : { *(.ARM.exidx*) }
}
