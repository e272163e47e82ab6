; As x86_64.ll. Bit 24 of the control register flushes denormal numbers.
define internal i64 @get_mode() #0 {
  %mode = call i64 @llvm.aarch64.get.fpcr()
  ret i64 %mode
}

define internal void @set_mode(i64 %mode, i1 %flushes) #0 {
  %flags = select i1 %flushes, i64 16777216, i64 0
  %chosen = or i64 %mode, %flags
  call void @llvm.aarch64.set.fpcr(i64 %chosen)
  ret void
}

define internal void @relax() #0 {
  call void @llvm.aarch64.isb(i32 15)
  ret void
}

declare i64 @llvm.aarch64.get.fpcr()
declare void @llvm.aarch64.set.fpcr(i64)
declare void @llvm.aarch64.isb(i32)
