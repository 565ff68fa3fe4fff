#include "textflag.h"

#define SPLAT(value, x, y) \
	MOVL         value, AX \
	VMOVD        AX, x     \
	VPBROADCASTB x, y

// func skipPlainAVX2(p []byte, lowest byte) int
TEXT ·skipPlainAVX2(SB), NOSPLIT, $0-40
	MOVQ    p_base+0(FP), SI
	MOVQ    p_len+8(FP), CX
	MOVBLZX lowest+24(FP), DX
	SPLAT($0x5c, X8, Y8)  // backslash
	SPLAT($0x22, X9, Y9)  // quote
	SPLAT($0x6e, X10, Y10) // n
	SPLAT($0x74, X11, Y11) // t
	SPLAT(DX, X12, Y12)
	XORQ    BX, BX
	SUBQ    $32, CX       // each step reads 33 bytes

step:
	CMPQ    BX, CX
	JGE     done
	VMOVDQU (SI)(BX*1), Y0
	VMOVDQU 1(SI)(BX*1), Y1

	// Y2: the next byte makes a common escape.
	VPCMPEQB Y1, Y8, Y2
	VPCMPEQB Y1, Y9, Y3
	VPCMPEQB Y1, Y10, Y4
	VPCMPEQB Y1, Y11, Y5
	VPOR     Y3, Y2, Y2
	VPOR     Y5, Y4, Y4
	VPOR     Y4, Y2, Y2

	// Y3: a backslash without one.
	VPCMPEQB Y0, Y8, Y3
	VPANDN   Y3, Y2, Y3

	// AX: any other byte that is not below the lowest.
	VPMAXUB   Y0, Y12, Y4
	VPCMPEQB  Y0, Y4, Y4
	VPANDN    Y4, Y3, Y4
	VPMOVMSKB Y4, AX
	XORL      $0xffffffff, AX
	JNZ       found
	ADDQ      $32, BX
	JMP       step

found:
	BSFL AX, AX
	ADDQ AX, BX

done:
	VZEROUPPER
	MOVQ BX, ret+32(FP)
	RET
