; A handler of XLA's foreign function interface, which walks an itinerary on XLA's buffers. It never takes the GIL.
;
; These types mirror the beginnings of those in xla/ffi/api/c_api.h. Each starts with its size and its extensions.
%Buffers = type { i64, ptr, i64, ptr, ptr }                  ; count, kinds, buffers
%Frame = type { i64, ptr, ptr, ptr, i32, %Buffers, %Buffers } ; functions, context, stage, operands, results
%Buffer = type { i64, ptr, i32, ptr }                        ; dtype, address
%Version = type { i64, ptr, i32, i32 }
%Functions = type { i64, ptr, %Version, ptr, ptr, ptr, ptr, ptr, ptr } ; 4 makes an error, and 8 gives the stream
%ErrorRequest = type { i64, ptr, ptr, i32 }                  ; message, code
%StreamRequest = type { i64, ptr, ptr, ptr }                 ; context, stream
%Extension = type { i64, i32, ptr, ptr }                     ; size, kind, next, metadata
%Metadata = type { i64, %Version, i32 }                      ; size, version, traits

; `fusec_walk` of runtime/devices/itineraries.ll, its table, and whether that is for a GPU.
%Itinerary = type { ptr, ptr, i64 }

@fusec_itinerary = global %Itinerary zeroinitializer
@refusal = private constant [31 x i8] c"fusec could not start a kernel\00"

define ptr @fusec_handle(ptr %frame) nounwind {
entry:
  %extension_field = getelementptr %Frame, ptr %frame, i64 0, i32 1
  %extension = load ptr, ptr %extension_field
  %is_plain = icmp eq ptr %extension, null
  br i1 %is_plain, label %run, label %examine
examine:
  %kind_field = getelementptr %Extension, ptr %extension, i64 0, i32 1
  %kind = load i32, ptr %kind_field
  %asks_for_metadata = icmp eq i32 %kind, 1
  br i1 %asks_for_metadata, label %answer, label %run
answer:
  %metadata_field = getelementptr %Extension, ptr %extension, i64 0, i32 3
  %metadata = load ptr, ptr %metadata_field
  %version = getelementptr %Metadata, ptr %metadata, i64 0, i32 1
  %traits = getelementptr %Metadata, ptr %metadata, i64 0, i32 2
  store %Version { i64 24, ptr null, i32 0, i32 1 }, ptr %version
  store i32 0, ptr %traits
  ret ptr null
run:
  %error = call ptr @run(ptr %frame)
  ret ptr %error
}

; Gives null or an error.
define internal ptr @run(ptr %frame) nounwind {
entry:
  %itinerary = load %Itinerary, ptr @fusec_itinerary
  %walk = extractvalue %Itinerary %itinerary, 0
  %table = extractvalue %Itinerary %itinerary, 1
  %gpu_flag = extractvalue %Itinerary %itinerary, 2
  %operand_count_field = getelementptr %Frame, ptr %frame, i64 0, i32 5, i32 2
  %result_count_field = getelementptr %Frame, ptr %frame, i64 0, i32 6, i32 2
  %operand_count = load i64, ptr %operand_count_field
  %result_count = load i64, ptr %result_count_field
  %count = add i64 %operand_count, %result_count
  %bases = alloca i64, i64 %count
  %message_slot = alloca ptr
  %stream_request = alloca %StreamRequest
  store %StreamRequest { i64 32, ptr null, ptr null, ptr null }, ptr %stream_request
  br label %locate
locate: ; there is always a workspace
  %number = phi i64 [0, %entry], [%located, %locate]
  %address = call i64 @address(ptr %frame, i64 %number)
  %base = getelementptr i64, ptr %bases, i64 %number
  store i64 %address, ptr %base
  %located = add i64 %number, 1
  %has_all = icmp eq i64 %located, %count
  br i1 %has_all, label %choose, label %locate
choose:
  %is_gpu = icmp ne i64 %gpu_flag, 0
  br i1 %is_gpu, label %ask, label %begin
ask:
  %stream_error = call ptr @ask_for_stream(ptr %frame, ptr %stream_request)
  %has_stream = icmp eq ptr %stream_error, null
  br i1 %has_stream, label %begin, label %no_stream
no_stream:
  ret ptr %stream_error
begin:
  %stream_field = getelementptr %StreamRequest, ptr %stream_request, i64 0, i32 3
  %stream = load ptr, ptr %stream_field
  %status = call i32 %walk(ptr %table, ptr %bases, ptr %stream, ptr %message_slot)
  switch i32 %status, label %refused [i32 0, label %end  i32 -1, label %out_of_range]
end:
  ret ptr null
out_of_range:
  %message = load ptr, ptr %message_slot
  %range_error = call ptr @error(ptr %frame, ptr %message, i32 11)
  ret ptr %range_error
refused:
  %internal_error = call ptr @error(ptr %frame, ptr @refusal, i32 13)
  ret ptr %internal_error
}

; The results are numbered after the operands. The last is the workspace, which starts on a cache line.
define internal i64 @address(ptr %frame, i64 %number) nounwind {
  %whole = load %Frame, ptr %frame
  %operand_count = extractvalue %Frame %whole, 5, 2
  %operands = extractvalue %Frame %whole, 5, 4
  %result_count = extractvalue %Frame %whole, 6, 2
  %results = extractvalue %Frame %whole, 6, 4
  %is_operand = icmp slt i64 %number, %operand_count
  %among_results = sub i64 %number, %operand_count
  %list = select i1 %is_operand, ptr %operands, ptr %results
  %place = select i1 %is_operand, i64 %number, i64 %among_results
  %buffer_field = getelementptr ptr, ptr %list, i64 %place
  %buffer = load ptr, ptr %buffer_field
  %address_field = getelementptr %Buffer, ptr %buffer, i64 0, i32 3
  %address = load i64, ptr %address_field
  %negated = sub i64 0, %address
  %gap = urem i64 %negated, $CACHE_LINE
  %last = sub i64 %result_count, 1
  %is_workspace = icmp eq i64 %among_results, %last
  %skipped = select i1 %is_workspace, i64 %gap, i64 0
  %start = add i64 %address, %skipped
  ret i64 %start
}

define internal ptr @ask_for_stream(ptr %frame, ptr %request) nounwind {
  %whole = load %Frame, ptr %frame
  %functions = extractvalue %Frame %whole, 2
  %context = extractvalue %Frame %whole, 3
  %context_field = getelementptr %StreamRequest, ptr %request, i64 0, i32 2
  store ptr %context, ptr %context_field
  %function_field = getelementptr %Functions, ptr %functions, i64 0, i32 8
  %get_stream = load ptr, ptr %function_field
  %error = call ptr %get_stream(ptr %request)
  ret ptr %error
}

define internal ptr @error(ptr %frame, ptr %message, i32 %code) nounwind {
  %request = alloca %ErrorRequest
  %with_message = insertvalue %ErrorRequest { i64 28, ptr null, ptr null, i32 0 }, ptr %message, 2
  %with_code = insertvalue %ErrorRequest %with_message, i32 %code, 3
  store %ErrorRequest %with_code, ptr %request
  %functions_field = getelementptr %Frame, ptr %frame, i64 0, i32 2
  %functions = load ptr, ptr %functions_field
  %function_field = getelementptr %Functions, ptr %functions, i64 0, i32 4
  %create = load ptr, ptr %function_field
  %error = call ptr %create(ptr %request)
  ret ptr %error
}
