// Package packaging holds what is installed beside the executable, and the scripts that install it.
package packaging
